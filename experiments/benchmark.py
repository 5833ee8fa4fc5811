"""metaprobe against TransformerLens, nnsight, transformers with hooks and a hand-written loop, in one process.

Exits with an error if any two disagree. Usage: python experiments/benchmark.py [--device cuda --shape 7b] [--size 0.1]
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from statistics import mean, median
from typing import Any

import benchmark_tools as tools
import torch
from benchmark_peers import AT, NEW_TOKENS, ByHand, Lens, Nnsight, Transformers
from benchmark_tools import Measured

import metaprobe as mp
from metaprobe.engine.kernels import prefers_onednn

OURS, OURS_DEFAULT = "metaprobe", "metaprobe, same kernel"
APART = "metaprobe, share=False"
LONG_TOKENS = 4000
HAND_ARMS, FEWEST = 2, 3  # arms that the loop is timed on; prompts in the first check
Contender = Callable[[], Measured]
TOLERANCE = 1e-4  # of an activation's norm


@dataclass
class Race:
    """One piece of work. Every contender returns a `Measured` whose seconds are for all of it."""

    name: str
    contenders: dict[str, Contender]
    compare: Callable[[Any, Any], str | None]  # ours and another's outputs, to what differs
    flops: Callable[[Any], float] | None = None  # from our outputs
    runs: dict[str, list[Measured]] = field(default_factory=dict)

    def run(self, names: Sequence[str]) -> None:
        for name in names:
            self.runs.setdefault(name, []).append(self.contenders[name]())
        for name, runs in self.runs.items():
            for run in runs:
                if problem := self.compare(self.runs[OURS][0].value, run.value):
                    sys.exit(f"{self.name}: {name} disagrees with {OURS}: {problem}")

    def seconds(self, name: str) -> float:
        return min(run.seconds for run in self.runs[name])


def ours(run: Contender, again: Contender, device: torch.device) -> dict[str, Contender]:
    """Where metaprobe multiplies with a faster kernel than the peers, it runs `again` with theirs."""
    differs = device.type == "cpu" and prefers_onednn()
    return {OURS: run} | ({OURS_DEFAULT: tools.default_kernel()(again)} if differs else {})


def distinct(rows: Sequence[Sequence[int]]) -> int:
    """Tokens that differ in themselves or in something before them."""
    return len({tuple(row[: i + 1]) for row in rows for i in range(len(row))})


def linear_flops(part: torch.nn.Module) -> int:
    return sum(2 * m.weight.numel() for m in part.modules() if isinstance(m, torch.nn.Linear))


def steering(model: Any, peers: list[Transformers], n: int, n_arms: int, demonstrations: bool, batch: int) -> Race:
    """On a model that cannot take the shared path, its own plain path stands in for the hand-written loop."""
    prompts, layer, device = tools.questions(n, demonstrations), model.n_layers // 2, model.module.device
    ids = [prompt.ids for prompt in model.encode(prompts)]
    vectors = tools.directions(model, prompts, layer, AT, n_arms)

    def sweep(first: int) -> Measured:
        arms = [[mp.Steer(vector, layer=layer, at=AT)] for vector in vectors]
        run = tools.measure(partial(model.sweep, prompts[:first], arms, NEW_TOKENS, stop_ids=[]), device)
        return Measured([[reply.token_ids for reply in arm] for arm in run.value], run.seconds * n / first, run.memory)

    def one_arm(peer: Transformers) -> Measured:
        run = tools.measure(partial(peer.steer, ids, vectors[:1], layer, batch), device)
        return Measured(run.value, run.seconds * n_arms, run.memory)

    def apart() -> Measured:
        arm = [mp.Steer(vectors[0], layer=layer, at=AT)]
        run = tools.measure(partial(plain.generate, prompts, NEW_TOKENS, arm, stop_ids=[]), device)
        return Measured([[reply.token_ids for reply in run.value]], run.seconds * n_arms, run.memory)

    def by_hand() -> Measured:
        def work() -> tuple[float, Any]:
            loop = ByHand(model.module)
            return tools.seconds(partial(loop.prepare, ids), device), loop.steer(vectors[:HAND_ARMS], layer)

        run = tools.measure(work, device)
        once, replies = run.value
        return Measured(replies, once + (run.seconds - once) * n_arms / HAND_ARMS, run.memory)

    def compare(our: Any, their: Any) -> str | None:
        wrong = sum(a != b for x, y in zip(our, their, strict=False) for a, b in zip(x, y, strict=False))
        if our[0] == clean and n > FEWEST:  # a few replies may well survive it
            return "the edit changes no reply, so agreeing would prove nothing"
        return f"{wrong} replies differ" if wrong else None

    def flops(replies: Any) -> float:
        fed = [(*row, *said[:-1]) for arm in replies for row, said in zip(ids, arm, strict=True)]
        below, above = distinct(fed), distinct([row[:AT] for row in ids]) + len(fed) * (NEW_TOKENS - 1 - AT)
        blocks = below * (layer + 1) + above * (model.n_layers - layer - 1)
        unembedding = len(fed) * NEW_TOKENS * linear_flops(model.module.lm_head)
        block = model.module.model.layers[0]
        unread = (above - len(fed) * NEW_TOKENS) * linear_flops(
            block.mlp
        )  # the last MLP serves only tokens that are read
        return blocks * linear_flops(block) - unread + unembedding

    clean = [reply.token_ids for reply in model.generate(prompts, NEW_TOKENS, stop_ids=[])]
    kind = "with" if demonstrations else "no"
    name = f"{n_arms} arms × {n} prompts of {mean(map(len, ids)):.0f} tokens, {kind} demonstrations"
    contenders: dict[str, Contender] = {peer.name: partial(one_arm, peer) for peer in peers}
    sweeps = ours(partial(sweep, n), partial(sweep, -(-n // 4)), device)
    if model.describe()["engine"] == "shared":
        return Race(name, contenders | {ByHand.name: by_hand} | sweeps, compare, flops)
    plain = mp.load(model.module, model.tokenizer, share=False, cache=False, progress=False)
    name += f", on a hybrid of {model.module.num_parameters() / 1e6:.0f}M random weights"
    return Race(name, contenders | {APART: apart} | sweeps, compare)


def reading(model: Any, peer: Transformers, length: int) -> Race:
    """The logits after one long prompt."""
    text, device = tools.passage(length, model.tokenizer), model.module.device
    ids = torch.tensor([model.encode([text])[0].ids], device=device)

    @torch.no_grad()
    def forward() -> torch.Tensor:
        return peer.module(ids, logits_to_keep=1, use_cache=False).logits[0].cpu()

    logits = partial(tools.measure, partial(model.logits, [text]), device)
    contenders = {peer.name: partial(tools.measure, forward, device)} | ours(logits, logits, device)
    return Race(f"one prompt of {ids.shape[1]:,} tokens", contenders, difference)


def difference(our: torch.Tensor, their: torch.Tensor) -> str | None:
    error = float(((our - their).norm(dim=-1) / our.norm(dim=-1)).max())
    return None if error <= TOLERANCE else f"a vector is off by {error:.1e} of its norm"


def capturing(model: Any, peers: list[Transformers], prompts: list[Any], kind: str, batch: int) -> Race:
    ids, device = [prompt.ids for prompt in model.encode(prompts)], model.module.device
    shared = 1 - distinct(ids) / sum(map(len, ids))
    name = f"capture of {len(ids)} {kind} statements of {mean(map(len, ids)):.0f} tokens, {shared:.0%} shared"
    others = {peer.name: partial(tools.measure, partial(peer.capture, ids, batch), device) for peer in peers}
    blocks = model.module.model.layers
    flops = distinct(ids) * linear_flops(blocks) - (distinct(ids) - len(ids)) * linear_flops(blocks[-1].mlp)
    capture = partial(tools.measure, partial(model.capture, prompts), device)
    return Race(name, others | ours(capture, capture, device), difference, lambda _: flops)


def update_rates(rates: dict[str, list[float]], module: Any) -> None:
    for name, seen in rates.items():
        with tools.default_kernel() if name == OURS_DEFAULT else nullcontext():
            seen += tools.product_rates(module)


def report(race: Race, peers: Sequence[str], rates: dict[str, list[float]]) -> None:
    print(f"\n{race.name}")
    for name, runs in race.runs.items():
        memory = max(run.memory or 0 for run in runs)
        times = ", ".join(f"{run.seconds:.2f}" for run in runs)
        print(f"  {name:24}{times:>18} s" + (f"{memory / 1e6:8.0f} MB above the loaded models" if memory else ""))
    rivals = [min(peers, key=race.seconds), *({ByHand.name, APART} & race.runs.keys())]
    for name, seen in rates.items():
        said = [f"{race.seconds(rival) / race.seconds(name):.2f}× {rival}" for rival in rivals]
        if race.flops:
            useful = race.flops(race.runs[OURS][0].value) / race.seconds(name)
            # On a shared host the rate moves, and one taken while it was slow would flatter our share of it.
            shares = (f"{useful / rate:.0%} of {rate / 1e9:.0f}" for rate in (max(seen), median(seen)))
            said.append(
                "{:.0f} useful GFLOP/s: {}, a large product's best, and {}, its median".format(useful / 1e9, *shares)
            )
        print(f"  {name}: {'; '.join(said)}")


def main() -> None:
    parser = tools.parser(__doc__)
    # The defaults were the peers' fastest, of sizes from 8 to 48, on a CPU. A GPU wants larger ones.
    parser.add_argument("--batch", type=int, default=32, help="prompts in a peer's batch")
    parser.add_argument("--long-batch", type=int, default=16, help="the same, for prompts with demonstrations")
    parser.add_argument(
        "--only", choices=["long", "short", "chat", "raw", "hybrid", "passage"], help="one piece of work"
    )
    parser.add_argument(
        "--shape", choices=tools.SHAPES, help="random weights of this shape, with the model's tokenizer"
    )
    parser.add_argument("--rounds", type=int, default=1, help="times that every contender runs; the best counts")
    flags = parser.parse_args()
    model = mp.load(flags.model, device=flags.device, dtype="float32", cache=False, progress=False)
    if flags.shape:
        model = tools.random_model(flags.shape, model.tokenizer, flags.device)
    hybrid = tools.random_model("hybrid", model.tokenizer, flags.device)
    hybrid_peers = [Transformers(hybrid.module, hybrid.tokenizer)]
    peers = [kind(model.module, model.tokenizer) for kind in (Transformers, Nnsight, Lens)]
    names = [peer.name for peer in peers]
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "transformers", "nnsight", "transformer-lens"))
    print(
        f"{flags.shape or flags.model}, float32, {model.module.device}, {torch.get_num_threads()} threads; {packages}"
    )

    def races(size: float) -> list[Race]:
        n, arms, statements = (
            max(least, round(size * full)) for least, full in ((FEWEST, 32), (HAND_ARMS, 40), (4, 64))
        )
        raw = tools.unshared_statements(statements, model.tokenizer)
        made = {
            "long": partial(steering, model, peers, n, arms, True, flags.long_batch),
            "short": partial(steering, model, peers, n, arms, False, flags.batch),
            "chat": partial(capturing, model, peers, tools.chat_statements(statements), "chat-templated", flags.batch),
            "raw": partial(capturing, model, peers, raw, "raw", flags.batch),
            "hybrid": partial(steering, hybrid, hybrid_peers, n, arms, True, flags.long_batch),
            "passage": partial(reading, model, peers[0], max(200, round(size * LONG_TOKENS))),
        }
        return [make() for name, make in made.items() if flags.only in (None, name)]

    for race in races(0):  # also warms every contender up
        race.run(list(race.contenders))
    print(f"All agree on a few prompts: the same tokens, and activations within {TOLERANCE:g}. Timed runs must too.")

    rates: dict[str, list[float]] = {name: [] for name in (OURS, OURS_DEFAULT) if name in race.contenders}
    print(
        f"Steering: metaprobe runs it all. Times are scaled from 1 arm for the peers, from {HAND_ARMS} for the loop, "
        "and from a quarter of the prompts with the same kernel."
    )
    for race in races(flags.size):
        update_rates(rates, model.module)
        race.run(list(race.contenders) * flags.rounds)
        # Our closest rivals run on both sides of us and keep their better time, so that drift cannot favour us.
        # Work that is no sweep is short enough for us to run twice as well.
        rivals = [name for name in names if name in race.runs]
        race.run([min(rivals, key=race.seconds), *({ByHand.name, APART} & race.runs.keys() or rates)])
        update_rates(rates, model.module)
        report(race, rivals, rates)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
