"""`mp.train`."""

from typing import Annotated, Any

from metaprobe.report import Result
from metaprobe.studies.catalog import Catalog, Further, Source, by_name
from metaprobe.studies.options import StudyOptions

METHODS = Catalog("train", "training run", "metaprobe.training.protocols")
Method = Annotated[Source, "'csa', 'knowrl', 'words' or 'select'; or 'compare', which assesses a saved adapter."]


@by_name(StudyOptions)
def train(name: Method, *arguments: Any, **options: Further) -> Result:
    """Teach a copy of the model to assess itself, and measure what changed.

    The trained model is `result.artifacts["adapter"].model`, or with `full=True` `["weights"].model`. With `out` it is
    saved in that subfolder of the run.
    """
    return METHODS.call(train, name, arguments, options)
