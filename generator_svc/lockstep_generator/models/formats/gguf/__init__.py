"""Reads GGUF, llama.cpp's file format. The header and the tokenizer are in `lockstep._service`."""
