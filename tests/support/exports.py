"""Downloads an export, and checks it with ONNX's checker and ONNX Runtime."""

import onnx
import onnxruntime


def download(client, name, size, piece=1 << 20):
    reads = (
        client.call("download.read", name=name, offset=offset, size=piece)
        for offset in range(0, size, piece)
    )
    return b"".join(read["data"] for read in reads)


def exported_bytes(client, graph, **options):
    ((name, size),) = client.call("graph.export", graph=graph, **options)["files"].items()
    return download(client, name, size)


def checked_export(client, graph, **options):
    model = onnx.load_from_string(exported_bytes(client, graph, **options))
    onnx.checker.check_model(model, full_check=True)
    return model


def run_elsewhere(model, feeds):
    """ONNX Runtime's outputs by name, for a model or the path of one."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def op_types(model):
    return {node.op_type for node in model.graph.node}


def opset(model):
    return next(entry.version for entry in model.opset_import if entry.domain == "")


def load(client, graph):
    """A Model of a graph as the protocol spells it."""
    name = client.new_name()
    client.call("graph.load", name=name, graph=graph)
    return client.model(name)
