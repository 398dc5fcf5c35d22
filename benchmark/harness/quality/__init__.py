"""What quantisation costs on real language, for our formats and for llama.cpp's."""
