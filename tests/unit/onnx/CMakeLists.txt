td_add_tests(onnx td_onnx)
