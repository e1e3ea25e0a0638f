"""Moves weights and adapters between a model on the server and PyTorch's world.

All of it goes by name. A model's variables and adapters are named by their modules' paths, perhaps
after a prefix that a wrapper or a calling graph has added.

    write_back      copies the weights into a module, and imports PyTorch
    save_peft       writes the adapters as peft's files
    whole_modules   which modules those files need too, such as a head; imports PyTorch
    load_peft       makes an adapted model from such files
    peft_files      their format, and which of peft's options are supported
    genai           how onnxruntime-genai renames and fuses a decoder's layers
    names           finds the prefix, and a module's linear layers
    contents        what a model on the server holds
"""
