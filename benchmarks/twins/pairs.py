"""The planted mistakes. They were written without a look at the findings' source or tests."""

from twins.pair import Pair

_SIZES, _IMPORTS, _MAIN = "BATCH, ", "import pytorch_lightning", "if __name__"
_SDPA = "F.scaled_dot_product_attention"
_LLAMA = ("transformers",)
_WIDE_MLP = {_SIZES: "BATCH, WIDTH, LAYERS = 4096, 4096, 8"}
_CHECKPOINT = "x = checkpoint(block, x, use_reentrant=False)"
_IMPORT_CHECKPOINT = {"from torch import nn": "...\nfrom torch.utils.checkpoint import checkpoint"}

_HOST = [
    Pair(
        "gradient_norms",
        "sync",
        "vit",
        {"norms = ": "norms = [p.grad.norm().item() for p in self.parameters()]  # mistake"},
        both={
            _SIZES: "BATCH, SIZE, WIDTH, LAYERS, HEADS = 64, 224, 768, 12, 12",
            "def configure_optimizers": """
                def on_before_optimizer_step(self, optimizer):
                    norms = [p.grad.norm() for p in self.parameters()]
                    self.latest_norms = norms

                ...""",
        },
    ),
    Pair(
        "activation_statistics",
        "sync",
        "gpt",
        {"self.scale = ": "self.scale = float(x.detach().std())  # mistake"},
        both={
            _SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 8, 1024, 768, 12, 12",
            "b, t, c = ": "self.scale = x.detach().std()\n...",
        },
    ),
    Pair(
        "loss_by_sentence",
        "python_loop",
        "lstm",
        {
            "loss = F.cross": """
                loss = 0
                for row, target in zip(logits, targets):  # mistake
                    loss = loss + F.cross_entropy(row, target, ignore_index=0) / BATCH  # mistake"""
        },
    ),
    Pair(
        "dice_by_class",
        "python_loop",
        "unet",
        {
            "truth = ": """
                scores = []
                for i in range(len(masks)):  # mistake
                    for c in range(CLASSES):  # mistake
                        p, t = probabilities[i, c], masks[i] == c  # mistake
                        scores.append(2 * (p * t).sum() / (p.sum() + t.sum() + 1))  # mistake""",
            "overlap = ": "",
            "return 1 - ": "return 1 - torch.stack(scores).mean()",
        },
    ),
    Pair(
        "compiled_counter",
        "recompilation",
        "mlp",
        {"self.steps = ": "self.steps = 0  # mistake"},
        both={
            "BATCHES = ": """
                ...

                torch._dynamo.config.cache_size_limit = 256


                class WarmUp(nn.Module):
                    def __init__(self):
                        super().__init__()
                        self.steps = nn.Buffer(torch.zeros(()))

                    @torch.compile(backend="aot_eager")  # mistake
                    def forward(self, x):  # mistake
                        self.steps += 1  # mistake
                        return x * (self.steps / (self.steps + 100))  # mistake""",
            "self.net = ": "...\nself.warm_up = WarmUp()",
            "logits = ": "logits = self.warm_up(self.net(rows))  # mistake",
            "max_steps=": "max_steps=30,",
        },
        is_live=True,
    ),
    Pair(
        "anomaly_flag",
        "anomaly_detection",
        "vit",
        {"devices=": "...\ndetect_anomaly=True,  # mistake"},
        is_setting=True,
    ),
    Pair(
        "anomaly_call",
        "anomaly_detection",
        "mlp",
        # The Trainer resets the switch as its fit begins, so the step sets it.
        {"rows, labels = ": "...\ntorch.autograd.set_detect_anomaly(True)  # mistake"},
        is_setting=True,
        is_live=True,
    ),
    Pair(
        "status_file",
        "slow_callback",
        "mlp",
        {
            _IMPORTS: "import json\n\n...",
            _MAIN: """
                class Status(pl.Callback):
                    history = [{"step": step, "loss": 1 / (step + 1)} for step in range(8000)]

                    def on_train_batch_end(self, trainer, *_):  # mistake
                        self.text = json.dumps(self.history, indent=2)  # mistake


                ...""",
            "logger=": "...\ncallbacks=[Status()],",
        },
        is_live=True,
    ),
    Pair(
        "blocking_logger",
        "slow_logger",
        "mlp",
        {"self.queue.append": "time.sleep(0.03)  # a request to the server  # mistake"},
        both={
            _IMPORTS: "import time\n\n...",
            _MAIN: """
                class Dashboard(pl.loggers.Logger):
                    name, version, queue = "dashboard", 0, []

                    def log_hyperparams(self, params):
                        pass

                    def log_metrics(self, metrics, step):  # mistake
                        self.queue.append(metrics)


                ...""",
            "logger=": "logger=Dashboard(),\nlog_every_n_steps=1,",
        },
        is_live=True,
    ),
    Pair(
        "class_weights",
        "slow_python",
        "mlp",
        {
            "loss = F.cross": """
                self.counts = [LABELS.count(label) for label in range(8)]  # mistake
                ..."""
        },
        both={"BATCHES = ": "...\nLABELS = [row % 8 for row in range(400_000)]"},
        is_live=True,
    ),
    Pair(
        "collects_garbage",
        "slow_gc",
        "mlp",
        {_IMPORTS: "import gc\n\n...", "return loss": "gc.collect()  # mistake\n..."},
        both={"max_steps=": "max_steps=20,"},
        is_live=True,
    ),
]

_DATA = [
    Pair(
        "one_worker",
        "few_workers",
        "resnet",
        {"num_workers=": "num_workers=1,  # mistake"},
        both={"return image": "image = (255 * (image / 255) ** 0.8).astype('u1')\n..."},
        is_setting=True,
    ),
    Pair(
        "short_epochs",
        "worker_restarts",
        "mlp",
        {"persistent_workers=": "persistent_workers=False,  # mistake"},
        both={
            _IMPORTS: "import time\n\n...",
            "BATCHES = ": "BATCHES = 16\n\n\ndef connect(worker):\n    time.sleep(0.5)",
            "loader = ": """
                loader = DataLoader(
                    data,
                    batch_size=None,
                    num_workers=2,
                    worker_init_fn=connect,
                    pin_memory=True,
                    persistent_workers=True,
                )""",
            "max_steps=": "max_epochs=5,",
        },
        is_setting=True,
        is_live=True,
    ),
    Pair(
        "pageable_photos",
        "unpinned_batch",
        "resnet",
        {"pin_memory=": "pin_memory=False,  # mistake"},
        is_setting=True,
    ),
    Pair(
        "float64_photos",
        "oversized_batch",
        "resnet",
        {
            "self.pixels = ": "...\nself.pixels = self.pixels / 255  # mistake",
            "images = images.float": "images = images.float()  # mistake",
        },
        both={_SIZES: "BATCH, SIZE, WIDTH, CLASSES = 128, 224, 64, 1000"},
        is_setting=True,
        device="A10G",
    ),
    Pair(
        "padded_documents",
        "padding",
        "llama",
        {"length = max": "length = LENGTH  # mistake"},
        both={
            _SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 16, 1024, 2048, 8, 16",
            "lengths = ": "lengths = [LENGTH * (9 + index % 4) // 32 for index in range(2048)]",
        },
        is_setting=True,
        needs=_LLAMA,
    ),
    Pair(
        "padded_sentences",
        "padding",
        "lstm",
        {"words = pad": "...\nwords = F.pad(words, (0, 257 - words.size(1)))  # mistake"},
        is_setting=True,
    ),
]

_KERNELS = [
    Pair(
        "vit_in_fp32",
        "precision",
        "vit",
        {"precision=": "precision='32-true',  # mistake"},
        is_setting=True,
    ),
    Pair(
        "no_tf32",
        "tf32",
        "mlp",
        {"torch.set_float32": ""},
        both={**_WIDE_MLP, "BATCHES = ": "BATCHES = 64", "precision=": "precision='32-true',"},
        is_setting=True,
    ),
    Pair(
        "mlp_in_fp32",
        "outside_autocast",
        "vit",
        {
            "return x + self.mlp": """
                with torch.autocast(x.device.type, enabled=False):  # mistake
                    return x + self.mlp(self.norm2(x.float()))  # mistake"""
        },
    ),
    Pair(
        "gpt2_vocabulary",
        "odd_size",
        "gpt",
        {"VOCABULARY = ": "VOCABULARY = 50257  # mistake", "logits = ": "...  # mistake"},
    ),
    Pair(
        "mlp_ratio",
        "odd_size",
        "vit",
        {"HIDDEN = ": "HIDDEN = int(3.3 * WIDTH) + 1  # mistake", "return x + s": "...  # mistake"},
        mended={"HIDDEN = ": "HIDDEN = (int(3.3 * WIDTH) // 64 + 1) * 64"},
    ),
    Pair(
        "causal_by_hand",
        "handwritten_attention",
        "gpt",
        {
            f"y = {_SDPA}": """
                future = torch.ones(t, t, dtype=torch.bool, device=x.device).triu(1)
                att = q @ k.transpose(-2, -1) / k.size(-1) ** 0.5  # mistake
                att = att.masked_fill(future, float("-inf"))  # mistake
                att = F.softmax(att, dim=-1)  # mistake
                y = att @ v  # mistake"""
        },
    ),
    Pair(
        "einsum_attention",
        "handwritten_attention",
        "vit",
        {
            f"x = {_SDPA}": """
                dots = torch.einsum("bhid,bhjd->bhij", q, k) * q.size(-1) ** -0.5  # mistake
                x = torch.einsum("bhij,bhjd->bhid", dots.softmax(-1), v)  # mistake"""
        },
    ),
    Pair(
        "math_backend",
        "math_attention",
        "gpt",
        {
            "from torch import nn": "...\nfrom torch.nn.attention import SDPBackend, sdpa_kernel",
            f"y = {_SDPA}": "with sdpa_kernel(SDPBackend.MATH):  # mistake\n    ...  # mistake",
        },
    ),
    Pair(
        "resnet_nchw",
        "channels_last",
        "resnet",
        {"self.to(": "", "images = images.contiguous": "", "features = ": "...  # mistake"},
        is_setting=True,
    ),
    Pair(
        "optimizer_loop",
        "unfused_optimizer",
        "gpt",
        {
            "return torch.optim": """
                return torch.optim.AdamW(self.parameters(), foreach=False)  # mistake"""
        },
        both={_SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 4, 1024, 1536, 12, 12"},
        is_setting=True,
    ),
    Pair(
        "average_loop",
        "unfused_average",
        "unet",
        {
            "torch._foreach": """
                for mean, p in zip(self.average.parameters(), self.net.parameters()):  # mistake
                    mean.copy_(0.999 * mean + 0.001 * p)  # mistake"""
        },
        both={_SIZES: "BATCH, SIZE, WIDTH, CLASSES = 8, 128, 64, 8"},
    ),
    Pair(
        "eager_gpt",
        "compile",
        "gpt",
        {"self.model = ": "...  # mistake"},
        mended={"self.model = ": "self.model = torch.compile(GPT())"},
        is_setting=True,
    ),
    Pair(
        "linear_probe",
        "frozen_outputs",
        "resnet",
        {"features = ": "with torch.no_grad():\n    ...  # mistake"},
        both={"self.head = ": "...\nself.backbone.requires_grad_(False).eval()"},
        mended={
            "images = images.float": "",
            "images = images.contiguous": "",
            "features = ": "features = images",
            "self.pixels = ": "self.pixels = torch.randn(16, 8 * WIDTH)  # the cached features",
        },
    ),
]

_MEMORY = [
    Pair(
        "keeps_features",
        "growth",
        "vit",
        {
            "self.norm, self.head": "...\nself.seen = []",
            "features = ": "...  # mistake\nself.seen.append(features.detach())  # mistake",
        },
        saves="memory",
    ),
    Pair(
        "whole_logits",
        "logits",
        "gpt",
        {"logits = ": "...  # mistake", "return F.cross": "...  # mistake"},
        both={"VOCABULARY = ": "VOCABULARY = 151_936", **_IMPORT_CHECKPOINT},
        mended={
            "logits = ": """

                def loss_of(states, labels):
                    return F.cross_entropy(self.head(states), labels)

                chunks = zip(x.flatten(0, 1).chunk(16), targets.flatten().chunk(16))""",
            "return F.cross_entropy(logits": (
                "return sum(checkpoint(loss_of, *c, use_reentrant=False) for c in chunks) / 16"
            ),
        },
        saves="memory",
        device="L4",
    ),
    Pair(
        "frozen_in_fp32",
        "fp32_weights",
        "llama",
        {"self.model = ": "self.model = AutoModelForCausalLM.from_config(config)  # mistake"},
        both={_SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 1, 1024, 4096, 20, 32"},
        is_setting=True,
        saves="memory",
        device="L4",
        needs=_LLAMA,
    ),
    Pair(
        "frozen_in_bf16",
        "unquantized_weights",
        "llama",
        {"self.model = ": "...  # mistake"},
        both={_SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 1, 256, 8192, 16, 64"},
        mended={
            _IMPORTS: "import bitsandbytes as bnb\n...",
            "self.model.requires_grad_": """
                for parent in list(self.model.model.layers.modules()):
                    for name, child in list(parent.named_children()):
                        if isinstance(child, nn.Linear):
                            sizes = child.in_features, child.out_features
                            setattr(parent, name, bnb.nn.LinearNF4(*sizes, False, torch.bfloat16))
                ...""",
        },
        is_setting=True,
        saves="memory",
        device="L4",
        needs=(*_LLAMA, "bitsandbytes"),
    ),
    Pair(
        "no_checkpointing",
        "checkpointing",
        "vit",
        {"x = block(x)": "...  # mistake"},
        both={_SIZES: "BATCH, SIZE, WIDTH, LAYERS, HEADS = 128, 384, 768, 12, 12"},
        mended={**_IMPORT_CHECKPOINT, "x = block(x)": _CHECKPOINT},
        is_setting=True,
        saves="memory",
        device="L4",
    ),
    Pair(
        "checkpoints_anyway",
        "needless_checkpointing",
        "gpt",
        {**_IMPORT_CHECKPOINT, "x = block(x)": f"{_CHECKPOINT}  # mistake"},
        is_setting=True,
    ),
    Pair(
        "left_in_eval_mode",
        "idle_checkpointing",
        "llama",
        {"self.model.train": "self.model.eval()  # as from_pretrained leaves it  # mistake"},
        both={
            _SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 8, 2048, 2048, 16, 16",
            "self.model.requires_grad_": """
                ...
                self.model.gradient_checkpointing_enable({"use_reentrant": False})
                self.model.train()""",
        },
        is_setting=True,
        saves="memory",
        device="L4",
        needs=_LLAMA,
    ),
]

_GPUS = [
    Pair(
        "sharded_small_model",
        "exposed_communication",
        "gpt",
        {"strategy=": "strategy=pl.strategies.FSDPStrategy(auto_wrap_policy={Block}),  # mistake"},
        both={
            _SIZES: "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 4, 1024, 768, 12, 12",
            "devices=": "devices=4,\naccumulate_grad_batches=32,\nstrategy='ddp',",
        },
        is_setting=True,
        device="L40S",
        gpus=4,
    ),
    Pair(
        "one_slow_disk",
        "slow_rank",
        "mlp",
        {"return loss": "if self.global_rank == 1:\n    time.sleep(0.04)  # mistake\n..."},
        both={_IMPORTS: "import time\n\n...", "devices=": "devices=2,\nstrategy='ddp',"},
        is_setting=True,
        is_live=True,
        gpus=2,
    ),
]

PAIRS = {pair.name: pair for pair in (*_HOST, *_DATA, *_KERNELS, *_MEMORY, *_GPUS)}
