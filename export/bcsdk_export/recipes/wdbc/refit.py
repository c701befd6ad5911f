"""Recovers the scikit-learn models behind the shipped `wdbc` bundle, for `bcsdk bench --peers`."""

from collections.abc import Mapping

import msgspec
from sklearn.datasets import load_breast_cancer

from bcsdk.bundle.archive import SHIPPED_BUNDLES, Bundle
from bcsdk.engines.base import RuntimeOptions
from bcsdk.runtime.model import Model
from bcsdk.stages import BuildContext
from bcsdk.stages.graph import StageGraph
from bcsdk_export.common.threads import limit_threads
from bcsdk_export.converters.members import Member
from bcsdk_export.data.tables import assign_groups
from bcsdk_export.recipes.wdbc.recipe import FEATURES, Config, create_builder, fit_model

MAX_DIFFERENCE = 1e-4


def refit_members(model: Model) -> Mapping[str, Member]:
    """Refit the shipped bundle, loaded as `model`, and return its members by file name.

    The result is empty if any probability on WDBC differs by more than `MAX_DIFFERENCE`: another
    version of a library may fit a different model, which would not be a valid baseline.
    """
    rows, is_benign = load_breast_cancer(return_X_y=True)
    # The feature selection is taken from the bundle. It depends on XGBoost's importances, which
    # changed with the histogram bin boundaries in XGBoost 3.3; no member is an XGBoost model.
    with Bundle(SHIPPED_BUNDLES["wdbc"], verify_signature=False) as bundle:
        context = BuildContext(RuntimeOptions(1), bundle.read_file)
        graph = StageGraph(bundle.manifest.stages, [FEATURES], lambda stage: stage.build(context))
        features = graph.run(rows, [])[FEATURES]
    training = model.manifest.card.training
    config = msgspec.convert(training["config"], Config)
    groups = assign_groups([""] * len(rows), [row.tobytes() for row in rows])
    with limit_threads(1):  # as in scripts/rebuild-wdbc
        stack = fit_model(rows, 1 - is_benign, groups, config, training["seed"], features)
    if abs(stack.predict_proba(rows) - model.predict_proba(rows)).max() > MAX_DIFFERENCE:
        return {}
    return create_builder(stack, model.classes, model.manifest.malignant, rows).members
