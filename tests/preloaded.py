"""What the server that ranks are forked from imports, since importing takes seconds."""

import gc
import importlib

MODULES = [
    "pytest",
    "tightfit",
    "torch._dynamo",
    "torch._inductor.output_code",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "bert", "t5")),
]
for name in MODULES:
    importlib.import_module(name)
gc.freeze()  # Each rank's collector would otherwise walk, and so copy, all of it.
