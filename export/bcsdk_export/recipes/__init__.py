"""The registry of recipes. Each implements `bcsdk_export.training.recipe.Recipe`.

Importing this package imports no recipe, so `bcsdk train --help` works without the `train` extra.
"""

import pkgutil
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from bcsdk_export.training.recipe import Recipe

_RECIPE_CLASSES = {
    "wdbc": "wdbc.recipe:WdbcRecipe",
    "histology": "histology:HistologyRecipe",
    "histology-risk": "histology_risk.recipe:HistologyRiskRecipe",
    "attention-ensemble": "attention_ensemble.recipe:AttentionEnsembleRecipe",
    "mammo-fusion": "mammo_fusion.recipe:MammoFusionRecipe",
    "mammo-stack": "mammo_stack.recipe:MammoStackRecipe",
    "lymph-node": "compact.lymph_node:LymphNodeRecipe",
    "mammo-mass": "compact.mammo_mass:MammoMassRecipe",
}
RECIPE_NAMES = tuple(_RECIPE_CLASSES)
PRESET_NAMES = ("quick", "paper")


def load_recipe(name: str) -> Recipe[Any]:
    """Import and return the recipe `name`, one of `RECIPE_NAMES`."""
    return cast("Recipe[Any]", pkgutil.resolve_name(f"{__name__}.{_RECIPE_CLASSES[name]}")())
