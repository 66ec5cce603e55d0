"""Published models, downloaded from Hugging Face and exported as their users would."""

import numpy as np

# The repository, the class that loads it, and the options to load it with.
EXPORTS = {
    "BERT-base": ("google-bert/bert-base-uncased", "AutoModel", {}),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", {"use_cache": False}),
    "SmolLM2-135M": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        {"use_cache": False, "dtype": "float32"},
    ),
    "ViT-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification", {}),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification", {}),
}


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(length=128):
    ids = np.random.default_rng(0).integers(1000, 30_000, size=(1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def exported(name, folder, **changes):
    """The path of the model, exported into `folder` unless it is there already, and inputs for it."""
    repository, loader, options = EXPORTS[name]
    image = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    path, inputs = folder / f"{name}.onnx", image if "Image" in loader else tokens()
    if not path.exists():
        import torch
        import transformers

        model = getattr(transformers, loader).from_pretrained(repository, **options, **changes).eval()
        tensors = {key: torch.from_numpy(x) for key, x in inputs.items()}
        torch.onnx.export(model, (), path, kwargs=tensors, verbose=False)
    return path, inputs
