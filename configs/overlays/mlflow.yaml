# It needs the mlflow extra. To see the curves: mlflow server --backend-store-uri sqlite:///RUN/mlflow.db
trainer:
  logger+:
    class_path: lit_ppo.features.trackers.MLflow
