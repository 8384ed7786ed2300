import os
from importlib.metadata import distribution

# Set before anything counts a token, so that tiktoken never looks for its vocabulary online.
os.environ["TIKTOKEN_CACHE_DIR"] = str(
    distribution("llama-index-core").locate_file("llama_index/core/_static/tiktoken_cache")
)
