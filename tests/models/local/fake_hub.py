"""A fake Hugging Face hub on loopback, and the source files of a tiny SmolLM3."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
from gguf.vocab import bytes_to_unicode

CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TAG_TOKENS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def build_source_files(letter="a", window=2**18):
    """Return the files of a model that has one token per byte and generates only `letter`."""
    vocab = {text: byte for byte, text in bytes_to_unicode().items()} | {"zq": 256}
    added_tokens = [
        {"id": 257 + index, "content": text, "special": text in CONTROL_TOKENS}
        for index, text in enumerate(CONTROL_TOKENS + TAG_TOKENS)
    ]
    vocab_size, hidden_size = len(vocab) + len(added_tokens), 64
    config = {
        **dict.fromkeys(("hidden_size", "intermediate_size"), hidden_size),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 258),
        "vocab_size": vocab_size,
        "max_position_embeddings": window,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }
    embeddings = np.ones((vocab_size, hidden_size))
    embeddings[ord(letter)] = 2
    layer = {f"self_attn.{name}_proj": np.zeros((hidden_size, hidden_size)) for name in "qkvo"}
    layer |= {
        f"mlp.{name}_proj": np.zeros((hidden_size, hidden_size)) for name in ("gate", "up", "down")
    }
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), np.ones(hidden_size))
    tokenizer = {"model": {"vocab": vocab, "merges": [["z", "q"]]}, "added_tokens": added_tokens}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "chat_template.jinja": TEMPLATE.encode(),
        "model-1.safetensors": _encode_safetensors(
            {"embed_tokens": embeddings, "norm": np.ones(hidden_size)}
        ),
        "model-2.safetensors": _encode_safetensors(
            {f"layers.0.{key}": value for key, value in layer.items()}
        ),
    }


def _encode_safetensors(tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        tensor_bytes = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(data), len(data) + len(tensor_bytes)]
        header[f"model.{name}.weight"] = {
            "dtype": "BF16",
            "shape": values.shape,
            "data_offsets": span,
        }
        data += tensor_bytes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class FakeHub(ThreadingHTTPServer):
    """Serves `repositories`, and responds with `error_status` for any other.

    Attributes:
        downloads: The name and start offset of each requested file.
        metadata_overrides: Fields that replace a file's real ones in the listing.
        pause_offset: A download sends this many bytes, then waits for `resumed`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.metadata_overrides, self.error_status = {}, {}, 403
        self.request_count, self.downloads = 0, []
        self.pause_offset, self.paused, self.resumed = None, threading.Event(), threading.Event()

    def build_entry(self, name, data):
        digest = hashlib.sha256(data).hexdigest()
        metadata = {"size": len(data), "oid": digest} | self.metadata_overrides.get(name, {})
        return {"type": "file", "path": name, **metadata, "lfs": {**metadata, "pointerSize": 130}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.request_count += 1
        path = unquote(urlsplit(self.path).path)
        owner, repo, action, _, *name = path.removeprefix("/api/models").strip("/").split("/")
        files = hub.repositories.get(f"{owner}/{repo}")
        if files is None:
            return self.send_body(hub.error_status, b"{}")
        if action == "tree":
            return self.send_body(
                200, json.dumps([hub.build_entry(*item) for item in files.items()]).encode()
            )
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.downloads.append(("/".join(name), start))
        return self.send_body(
            206 if start else 200, files["/".join(name)][start:], hub.pause_offset
        )

    def send_body(self, status, data, pause_offset=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        try:
            self.wfile.write(data[:pause_offset])
            if pause_offset is not None:
                self.server.paused.set()
                self.server.resumed.wait()
                self.wfile.write(data[pause_offset:])
        except OSError:
            pass

    def log_message(self, *_):
        pass
