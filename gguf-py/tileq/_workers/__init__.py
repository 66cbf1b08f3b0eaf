"""What the C++ library has Python do for it, each in a process of its own.

The library holds a copy of these files, so any Python with Jinja2 or huggingface_hub can run them.
They therefore import nothing from tileq. pipeline/python/worker.h is the other side.
"""
