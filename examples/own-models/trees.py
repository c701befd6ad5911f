"""Train LightGBM and XGBoost on WDBC, and save each in its native format."""

import lightgbm
import xgboost
from sklearn.datasets import load_breast_cancer

data = load_breast_cancer()
names = [name.replace(" ", "_") for name in data.feature_names]
is_malignant = data.target == 0

dataset = lightgbm.Dataset(data.data, is_malignant, feature_name=names)
parameters = {"objective": "binary", "num_leaves": 8, "num_threads": 1, "verbose": -1}
lightgbm.train(parameters, dataset, 60).save_model("lightgbm.txt")

dataset = xgboost.DMatrix(data.data, is_malignant, feature_names=names)
parameters = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
xgboost.train(parameters, dataset, 40).save_model("xgboost.json")
