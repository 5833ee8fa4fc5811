"""What runs when the user names nothing. The command line reads this before any heavy library loads."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
N_CONTROLS = 19  # of each family: the fewest with which beating them all gives p = 0.05
DOSES = (0.25, 0.5, 1.0)  # steering strengths, in mean activation norms; each runs in both signs
LARGER = {"HuggingFaceTB/SmolLM2-135M-Instruct": DEFAULT_MODEL, DEFAULT_MODEL: "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
ARTIFACTS = (
    "probe",
    "direction",
    "monitor",
    "sae",
    "latents",
    "adapter",
    "weights",
)  # the subfolders that a run may write

# What a run records of its model under the names of `mp.load`'s options, so that the model can be loaded again.
RELOAD_OPTIONS = ("revision", "dtype", "quantize", "quantization_config", "thinking", "chat")
