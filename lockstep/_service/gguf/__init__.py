"""What the services share of GGUF, llama.cpp's file format. Nothing here needs torch."""
