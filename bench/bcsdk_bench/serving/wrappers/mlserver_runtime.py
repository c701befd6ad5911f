"""A custom runtime for MLServer, whose adaptive batching passes it many rows per call."""

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse

from bcsdk_bench.baselines.pipeline import BaselineCase
from bcsdk_bench.serving.wrappers import load_reference_pipeline


class BaselineRuntime(MLModel):  # type: ignore[misc]  # MLServer is in a separate environment
    """Serves the reference baseline."""

    async def load(self) -> bool:
        self._pipeline = load_reference_pipeline()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        case = BaselineCase(rows=NumpyCodec.decode_input(payload.inputs[0]))
        outputs = [NumpyCodec.encode_output("probabilities", self._pipeline.predict(case))]
        return InferenceResponse(model_name=self.name, outputs=outputs)
