"""The stage kinds that a bundle can use. To add one, subclass `Stage` and list it here."""

from bcsdk.stages.base import BuildContext, FileStage, Stage, StageBuilder, StageFunction
from bcsdk.stages.columns import Join, Recode, Select
from bcsdk.stages.filters import Clahe, Gaussian, Median, Morphology, Stretch
from bcsdk.stages.fusion import Fuse
from bcsdk.stages.histology import Macenko, TileGrid, Tiles, TissueMask
from bcsdk.stages.mammography import BreastCrop, LbpHistogram
from bcsdk.stages.models import LinearEstimator, Network, TreeEnsemble
from bcsdk.stages.outliers import (
    ColorStatistics,
    FeatureOutlier,
    HistologyOutlier,
    SizeOutlier,
    StainOutlier,
)
from bcsdk.stages.resize import PillowResize, Resize
from bcsdk.stages.transport import Sinkhorn

AnyStage = (
    BreastCrop
    | Clahe
    | ColorStatistics
    | FeatureOutlier
    | Fuse
    | Gaussian
    | HistologyOutlier
    | Join
    | LbpHistogram
    | LinearEstimator
    | Macenko
    | Median
    | Morphology
    | Network
    | PillowResize
    | Recode
    | Resize
    | Select
    | Sinkhorn
    | SizeOutlier
    | StainOutlier
    | Stretch
    | TileGrid
    | Tiles
    | TissueMask
    | TreeEnsemble
)

__all__ = [
    "AnyStage",
    "BreastCrop",
    "BuildContext",
    "Clahe",
    "ColorStatistics",
    "FeatureOutlier",
    "FileStage",
    "Fuse",
    "Gaussian",
    "HistologyOutlier",
    "Join",
    "LbpHistogram",
    "LinearEstimator",
    "Macenko",
    "Median",
    "Morphology",
    "Network",
    "PillowResize",
    "Recode",
    "Resize",
    "Select",
    "Sinkhorn",
    "SizeOutlier",
    "Stage",
    "StageBuilder",
    "StageFunction",
    "StainOutlier",
    "Stretch",
    "TileGrid",
    "Tiles",
    "TissueMask",
    "TreeEnsemble",
]
