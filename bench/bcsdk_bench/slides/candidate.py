"""bcsdk's side of the slide benchmark. It imports only what `bcsdk infer` does."""

import functools
from collections.abc import Callable

from bcsdk.loading import LoadOptions, load_model
from bcsdk.runtime.slides.options import SlideOptions


def prepare_bcsdk_pipeline(
    bundle_path: str, load_options: LoadOptions, slide_path: str, options: SlideOptions
) -> Callable[[], object]:
    """Load the model, and return the call that predicts the slide and writes its three files."""
    import bcsdk.runtime.slides.predictor  # noqa: F401  (no pipeline's time includes imports)

    model = load_model(bundle_path, load_options)
    model.warm_up()
    return functools.partial(model.predict_slide, slide_path, **options._asdict())
