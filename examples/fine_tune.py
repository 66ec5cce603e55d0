"""Fine-tune a Hugging Face classifier in half, pipelined over 2 IPUs. Needs the extra `hf`.

Each run is one update, from four micro-batches of one review. `module` has the new weights at the end.
"""

from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

import ipusim

module = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").train()
tokens = AutoTokenizer.from_pretrained(module.name_or_path)(["Superb", "Dull", "Good", "Awful"], padding=True)
batch = {k: x[:, None] for k, x in BatchEncoding(dict(tokens, labels=[1, 0, 1, 0]), tensor_type="pt").items()}
one = {k: x[0] for k, x in batch.items()}

setup = {"precision": "half", "loss_scaling": 128, "ipus": 2, "pipeline": True, "accumulation": 4}
trainer = ipusim.compile(module, inputs=one, loss="loss", optimizer=ipusim.optim.AdamW(lr=1e-4), **setup)
for _ in range(10):
    print(f"loss {trainer.run(batch)['loss'].mean():.3f}")
trainer.update_module()
