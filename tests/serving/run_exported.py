"""Runs an exported model where embedps cannot be imported: run_exported.py MODEL CASES"""

import sys

import torch

sys.modules["embedps"] = None
model, cases = sys.argv[1], torch.load(sys.argv[2])
if model.endswith(".onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(model)

    def run(*inputs):
        named = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, named)))
else:
    run = torch.export.load(model).module()
for inputs, expected in cases:
    torch.testing.assert_close(run(*inputs), expected)
print(len(cases), "equal")
