"""`metaprobe features`."""

from typing import Annotated

from typer import Option

from metaprobe.cli import options as o
from metaprobe.cli.session import Session, with_shared_flags


@with_shared_flags
def features(
    session: Session,
    data: Annotated[str, Option(help="A table of entities and their attributes, or any questions.")] = "entities",
    limit: o.Limit = None,
    sae: Annotated[
        str | None, Option(help="A folder or release:id; several, joined by commas or by {layer}. By default, train.")
    ] = None,
    layers: Annotated[
        str | None, Option(help="Where to train SAEs, or what fills {layer}, as in 8,12 or 8-20.")
    ] = None,
    corpus: Annotated[str | None, Option(help="A file of ordinary text. By default, the model writes some.")] = None,
    corpus_tokens: Annotated[int, Option(min=1, help="How much of it to use.")] = 16384,
    sae_latents: Annotated[int, Option(help="The size of a trained SAE.")] = 512,
    sae_k: Annotated[int, Option(help="How many of its latents are active at once.")] = 32,
    sae_steps: Annotated[int, Option(help="Its training steps, of 256 tokens each.")] = 500,
    chat_model: Annotated[str | None, Option(help="Test the latents on this model, tuned from --model.")] = None,
    behavior: o.Behavior = "refusal",
    doses: o.Doses = "0.25,0.5,1",
    n_controls: o.Controls = 19,
    n_items: Annotated[int, Option(help="How many held-out items to steer; 0 only searches.")] = 24,
    patch_map: Annotated[bool, Option("--patch-map", help="Patch known entities into unknown ones.")] = False,
    stop_measure: o.StopMeasure = None,
) -> None:
    """Search SAE latents for known-entity and uncertainty signals, and test that they drive a behaviour."""
    from metaprobe.commands.features.command import features
    from metaprobe.sae.corpus import read_corpus
    from metaprobe.sae.entities import entities_in

    encoding = session.flags["encoding"]
    items = entities_in(data, session.flags["columns"], encoding) or session.task(data)
    search = {
        "sae": sae and sae.split(","),
        "layers": o.layer_list(layers),
        "corpus": corpus and read_corpus(corpus, encoding),
    }
    training = {"corpus_tokens": corpus_tokens, "sae_latents": sae_latents, "sae_k": sae_k, "sae_steps": sae_steps}
    causal = {"behavior": behavior, "doses": o.numbers(doses, "--doses"), "n_controls": n_controls, "n_items": n_items}
    chat = chat_model and session.model(chat_model)
    session.run(features, data=items, limit=limit, chat_model=chat, patch_map=patch_map, **search, **training, **causal)
