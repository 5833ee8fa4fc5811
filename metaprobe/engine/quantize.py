"""Models whose weights are stored in fewer bits."""

from typing import Any


def describe_quantization(module: Any) -> dict[str, Any]:
    """What a run records of how the module's weights are quantised; nothing if they are not."""
    method = getattr(getattr(module.config, "quantization_config", None), "quant_method", None)
    return {"quantization": getattr(method, "value", method)} if method else {}
