"""What runs when the user names nothing. The command line reads this before any heavy library loads."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
N_CONTROLS = 19  # of each family: the fewest with which beating them all gives p = 0.05
DOSES = (-1.0, -0.5, -0.25, 0.25, 0.5, 1.0)  # steering strengths, in mean activation norms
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


def default_data(behavior: str) -> str:
    return "arithmetic" if behavior == "stopping" else "facts"
