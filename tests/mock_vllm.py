"""A loopback server with the routes, defaults and errors of `vllm serve`, on a plain transformers model."""

import json
import threading
from contextlib import contextmanager, suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVELOPMENT_ROUTES = ("/collective_rpc", "/pause", "/resume", "/reset_prefix_cache")
# vLLM takes omitted parameters from the model's generation_config.json. These are Qwen2.5's.
SAMPLING_DEFAULTS = {
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "repetition_penalty": 1.05,
    "max_tokens": 16,
}


class RequestError(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class MockVLLM:
    """`before_request(path, body)` may raise, block or return True, which drops the connection."""

    def __init__(
        self, directory, tokenizer=None, logprobs_mode="processed_logprobs", max_model_len=2048, dev_mode=True
    ):
        self.root, self.name = str(directory), "served-model"
        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(directory)
        self.logprobs_mode, self.max_model_len, self.dev_mode = logprobs_mode, max_model_len, dev_mode
        self.model = AutoModelForCausalLM.from_pretrained(directory).eval()
        self.weights_path, self.adapters, self.requests, self.authorizations = self.root, {}, [], set()
        self.before_request = lambda path, body: False
        self.resumed_event, self.engine_lock = threading.Event(), threading.Lock()
        self.resumed_event.set()

    def list_requests(self, path):
        return [body for request_path, body in self.requests if request_path == path]

    def handle_request(self, path, body):
        routes = {
            "/health": lambda body: "",
            "/v1/models": self.list_models,
            "/detokenize": lambda body: {"prompt": self.tokenizer.decode(body["tokens"])},
            "/v1/completions": self.create_completion,
            "/v1/load_lora_adapter": self.load_adapter,
            "/v1/unload_lora_adapter": self.unload_adapter,
            "/collective_rpc": self.call_worker_method,
            "/reset_prefix_cache": lambda body: "",
            "/pause": lambda body: self.resumed_event.clear() or {"status": "paused"},
            "/resume": lambda body: self.resumed_event.set() or {"status": "resumed"},
        }
        if path not in routes or (path in DEVELOPMENT_ROUTES and not self.dev_mode):
            raise RequestError(404, "Not Found")
        return routes[path](body)

    def list_models(self, body):
        base = {"id": self.name, "root": self.root, "parent": None, "max_model_len": self.max_model_len}
        adapters = [
            {"id": name, "root": path, "parent": self.name, "max_model_len": None}
            for name, (path, _) in self.adapters.items()
        ]
        return {"object": "list", "data": [base, *adapters]}

    def load_adapter(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise RequestError(400, f"An adapter named {name} is loaded.")
        self.adapters[name] = path, PeftModel.from_pretrained(deepcopy(self.model), path).merge_and_unload()
        return "Success"

    def unload_adapter(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise RequestError(404, "No such adapter.")
        return "Success"

    def call_worker_method(self, body):
        assert body["method"] == "reload_weights"
        with self.engine_lock:
            self.weights_path = body["kwargs"]["weights_path"]
            self.model = AutoModelForCausalLM.from_pretrained(self.weights_path, dtype=torch.float32).eval()
        return {"results": [None]}

    def create_completion(self, body):
        body = SAMPLING_DEFAULTS | {"n": 1, "seed": 0, "stop": [], "stop_token_ids": []} | body
        if body["model"] != self.name and body["model"] not in self.adapters:
            raise RequestError(404, f"No model is named {body['model']}.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len or body["max_tokens"] < 1:
            raise RequestError(400, "max_tokens does not fit the context length.")
        if body["n"] > 1 and body["temperature"] == 0:
            raise RequestError(400, "Greedy sampling needs n=1.")
        self.resumed_event.wait()
        with self.engine_lock, torch.inference_mode():
            model = self.model if body["model"] == self.name else self.adapters[body["model"]][1]
            choices = self.generate_choices(model, body)
            if body.get("prompt_logprobs") is not None:
                log_probs = model(torch.tensor([body["prompt"]])).logits[0].log_softmax(-1)
                choices[0]["prompt_logprobs"] = [None] + [
                    {str(token_id): {"logprob": log_probs[index, token_id].item(), "rank": 1}}
                    for index, token_id in enumerate(body["prompt"][1:])
                ]
        return {"choices": choices}

    def generate_choices(self, model, body):
        generators = [torch.Generator().manual_seed(body["seed"] + index) for index in range(body["n"])]
        stop_ids = {
            *body["stop_token_ids"],
            *(() if body.get("ignore_eos") else [self.tokenizer.eos_token_id]),
        }
        choices = [
            {"index": index, "token_ids": [], "logprobs": {"token_logprobs": []}, "finish_reason": "length"}
            for index in range(body["n"])
        ]
        input_ids, cache = torch.tensor([body["prompt"]] * body["n"]), None
        for _ in range(body["max_tokens"]):
            output = model(input_ids, past_key_values=cache, use_cache=True)
            logits, cache = output.logits[:, -1].float(), output.past_key_values
            processed = process_logits(logits, body).log_softmax(-1)
            reported = processed if self.logprobs_mode == "processed_logprobs" else logits.log_softmax(-1)
            input_ids = torch.stack(
                [
                    torch.multinomial(row.exp(), 1, generator=generator)
                    for row, generator in zip(processed, generators, strict=True)
                ]
            )
            for choice, token_id, row in zip(choices, input_ids[:, 0].tolist(), reported, strict=True):
                if choice["finish_reason"] == "length":
                    choice["token_ids"].append(token_id)
                    choice["logprobs"]["token_logprobs"].append(row[token_id].item())
                    text = self.tokenizer.decode(choice["token_ids"], True) if body["stop"] else ""
                    if token_id in stop_ids or any(stop in text for stop in body["stop"]):
                        choice["finish_reason"] = "stop"
        return (
            choices if body.get("return_token_ids") else [choice | {"token_ids": None} for choice in choices]
        )


def process_logits(logits, body):
    top_k = 1 if body["temperature"] == 0 else body["top_k"]
    logits = logits / (body["temperature"] or 1) / body["repetition_penalty"]
    if top_k > 0:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if body["top_p"] < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        is_outside = probabilities.cumsum(-1) - probabilities >= body["top_p"]
        logits = logits.masked_fill(is_outside.scatter(1, order, is_outside), -torch.inf)
    return logits


@contextmanager
def run_mock_vllm(directory, **options):
    server = MockVLLM(directory, **options)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            path = self.path.partition("?")[0]
            server.requests.append((path, body))
            server.authorizations.add(self.headers["Authorization"])
            try:
                if server.before_request(path, body):
                    self.close_connection = True
                    return
                status, content = 200, server.handle_request(path, body)
            except RequestError as error:
                status, content = error.status, {"error": {"message": error.message, "code": error.status}}
            payload = (content if isinstance(content, str) else json.dumps(content)).encode()
            with suppress(ConnectionError):  # The client may have cancelled the request.
                self.send_response(status)
                self.send_header("Content-Length", str(len(payload)))
                self.end_headers()
                self.wfile.write(payload)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, request, client_address):
            with suppress(ConnectionError):
                raise

    with Listener(("127.0.0.1", 0), Handler) as listener:
        server.url = f"http://127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.resumed_event.set()
            listener.shutdown()
