"""The pages. `_store.MODEL_KINDS` names the function that builds the page of each kind of model."""
