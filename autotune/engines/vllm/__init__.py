"""vLLM: its command line, our plugin for it, and a folder for each operation that the plugin serves."""
