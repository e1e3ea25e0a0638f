"""Exports a PyTorch module for `Client.load`. It imports PyTorch, an optional dependency.

`export` runs PyTorch's default exporter without its optimizer, which would merge and fold
parameters. The server reads most of what training needs from the exporter's own metadata, and the
other modules here supply what no file would hold:

    example    the user's example as arguments, and the names of inputs and outputs
    sizes      which axes can be free
    gradients  where autograd stops, as seen while the module is traced
    onnx_form  frozen and tied parameters, and the bytes to send

`decoder` stands apart. It exports a language model for generation, and imports transformers.
"""

from .export import export

__all__ = ["export"]
