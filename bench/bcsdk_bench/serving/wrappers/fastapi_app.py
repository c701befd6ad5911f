"""A minimal FastAPI application. Its handlers are coroutines, which avoids a thread per request."""

import numpy as np
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from bcsdk_bench.baselines.pipeline import BaselineCase
from bcsdk_bench.serving.wrappers import load_reference_pipeline

app = FastAPI()
pipeline = load_reference_pipeline()


class _RowTensor(BaseModel):
    shape: list[int]
    data: list[float]


class _RowRequest(BaseModel):
    inputs: list[_RowTensor]


@app.get("/v2/models/{name}/ready")
async def get_readiness() -> JSONResponse:
    """Report that the model is loaded."""
    return JSONResponse({"ready": True})


@app.post("/v2/models/{name}/infer")
async def predict_rows(request: _RowRequest) -> JSONResponse:
    """Return the probabilities of the request's rows."""
    (tensor,) = request.inputs
    output = pipeline.predict(BaselineCase(rows=np.reshape(tensor.data, tensor.shape)))
    return JSONResponse({"outputs": [{"name": "probabilities", "data": output.ravel().tolist()}]})
