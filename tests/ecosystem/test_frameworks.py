"""The line that docs/frameworks.md gives for each framework. Each test runs once without it and once with it."""

import pytest
import torch
import transformers
from models import llama

import fusion

pytestmark = pytest.mark.long

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def expect_eagers_results(run, tolerance=1e-4):
    """`run(compiled)` must give the same either way, and reach generated kernels only if it is compiled."""
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        before = fusion.stats()
        results.append(run(compiled))
        assert (fusion.stats() != before) == compiled
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_hugging_face_trainer_trains_evaluates_and_saves(accelerate, tmp_path, bf16):
    def run(compiled):
        model, batch = llama(layers=1)
        rows = [dict(zip(batch, row), unused="a column that Trainer must drop") for row in zip(*batch.values())] * 2
        sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3, "max_steps": 3}
        settings = {"optim": "sgd", "learning_rate": 0.1, "bf16": bf16, "use_cpu": DEVICE == "cpu", "report_to": []}
        if compiled:
            model.compile(backend="fusion")
        trainer = transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **sizes, **settings), train_dataset=rows, eval_dataset=rows
        )
        losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        trainer.save_model()
        return losses, type(model).from_pretrained(tmp_path).state_dict()

    expect_eagers_results(run, 5e-3 if bf16 else 1e-4)


def test_accelerate_prepares_a_compiled_model(accelerate):
    def run(compiled):
        accelerator, (model, batch) = accelerate.Accelerator(gradient_accumulation_steps=2), llama(layers=1)
        if compiled:
            model.compile(backend="fusion")
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(**{name: x.to(accelerator.device) for name, x in batch.items()}).loss)
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.get_state_dict(model)

    expect_eagers_results(run)


def test_accelerate_still_refuses_the_name(accelerate):
    """Once it takes any registered back end, the docs should give `torch_compile_backend` instead."""
    with pytest.raises(ValueError, match="FUSION"):
        accelerate.utils.TorchDynamoPlugin(backend="fusion")


def test_lightning_fits_a_compiled_module(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def run(compiled):
        module, data = Classifier(), torch.utils.data.TensorDataset(torch.randn(12, 8), torch.randint(4, (12,)))
        trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, default_root_dir=tmp_path)
        trainer.fit(
            torch.compile(module, backend="fusion") if compiled else module, torch.utils.data.DataLoader(data, 4)
        )
        return trainer.callback_metrics, torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]

    expect_eagers_results(run)


def test_a_diffusers_pipeline_samples_with_a_compiled_denoiser():
    diffusers = pytest.importorskip("diffusers")

    def run(compiled):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [16]}
        unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks)
        pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(num_train_timesteps=30)).to(DEVICE)
        if compiled:
            pipe.unet.compile(backend="fusion")
        return pipe(2, torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np").images

    expect_eagers_results(run)


def test_diffusers_compiles_repeated_blocks():
    from ecosystem.zoo import flux

    def run(compiled):
        model, batch = flux()
        if compiled:
            model.compile_repeated_blocks(backend="fusion")
        with torch.no_grad():
            return model.to(DEVICE)(**{name: x.to(DEVICE) for name, x in batch.items()}).sample

    expect_eagers_results(run)


def test_timm_compiles_a_task_as_its_training_script_does():
    timm, tasks = pytest.importorskip("timm"), pytest.importorskip("timm.task")

    def run(compiled):
        model = timm.create_model("test_vit", img_size=32, depth=1, num_classes=5).to(DEVICE)
        task = tasks.ClassificationTask(model, torch.nn.CrossEntropyLoss(label_smoothing=0.1), device=DEVICE)
        if compiled:
            task.compile(backend="fusion")
        loss = task(torch.randn(4, 3, 32, 32).to(DEVICE), torch.tensor([1, 0, 4, 2], device=DEVICE))["loss"]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expect_eagers_results(run)
