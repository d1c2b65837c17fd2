"""GPT-2 from the model hub: import, a LoRA fine-tune on two ranks with a kill, merge, and export."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ckptio
from ckptio.cli import main
from harness.ranks import Died, outcomes, run

STEPS = 4
PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])


class Lora(nn.Module):
    """What a projection's output gains. It is a child of the projection, whose own keys stay as they are."""

    def __init__(self, projection, rank=4):
        super().__init__()
        self.down = nn.Parameter(torch.randn(projection.weight.shape[0], rank) / 30)
        self.up = nn.Parameter(torch.zeros(rank, projection.weight.shape[1]))
        self.hook = projection.register_forward_hook(
            lambda _, given, output: output + given[0] @ self.down @ self.up
        )


def build(hub):
    """The weights are left as memory happens to be: loading must fill them all."""
    from transformers import GPT2Config, GPT2LMHeadModel
    from transformers.modeling_utils import no_init_weights

    with no_init_weights():
        model = GPT2LMHeadModel(GPT2Config.from_pretrained(hub))
    model.tie_weights()
    model.requires_grad_(False)
    torch.manual_seed(0)
    for block in model.transformer.h:
        block.attn.c_attn.lora = Lora(block.attn.c_attn)
    return model


def fine_tune(hub, base, url, kill_at=None):
    model = build(hub)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    text = torch.randint(5000, (2 * STEPS, 8))
    loader = ckptio.resumable(DataLoader(text, sampler=DistributedSampler(text)))
    torch.manual_seed(dist.get_rank())
    state = {"model": parallel, "optimizer": optimizer, "data": loader}
    with ckptio.Checkpointer(url, state, load_path=base, save_interval=2, keep_last=1) as ckpt:
        first = step = ckpt.resume(skip=["model/*.lora.*"])
        for batch in loader:
            parallel(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            ckpt.maybe_save(step)
            if step == kill_at:
                ckpt.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    with torch.no_grad():
        return first, model.eval()(PROMPT).logits.numpy()


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpt2_is_imported_fine_tuned_merged_and_exported(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import GPT2LMHeadModel

    hub = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])
    base, url, exported = tmp_path / "base", tmp_path / "run", tmp_path / "exported"
    assert main(["import", hub, str(base)]) == 0

    with torch.no_grad():
        original = GPT2LMHeadModel.from_pretrained(hub)(PROMPT).logits
        untrained = ckptio.load(base, {"model": build(hub)}, skip=["model/*.lora.*"])["model"].eval()
        assert torch.equal(untrained(PROMPT).logits, original)
    del untrained

    _, uninterrupted = run(2, fine_tune, hub, base, tmp_path / "reference")[0]
    killed = outcomes(2, fine_tune, hub, base, url, kill_at=3)
    assert Died(-signal.SIGKILL) in killed
    first, tuned = run(2, fine_tune, hub, base, url)[0]
    assert first == 2 and (tuned == uninterrupted).all()

    model = ckptio.load(url, {"model": build(hub)})["model"].eval()
    with torch.no_grad():
        for block in model.transformer.h:
            projection = block.attn.c_attn
            projection.weight += projection.lora.down @ projection.lora.up
            projection.lora.hook.remove()
            del projection.lora
        merged = model(PROMPT).logits
    with ckptio.Checkpointer(tmp_path / "merged", {"model": model}, background=False) as ckpt:
        ckpt.save(STEPS)
    model.config.save_pretrained(exported)
    assert main(["export", str(tmp_path / "merged"), str(exported), "--shard-size", "200MB"]) == 0

    loaded, report = GPT2LMHeadModel.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        logits = loaded(PROMPT).logits
    assert torch.equal(logits, merged)
    torch.testing.assert_close(logits, torch.from_numpy(tuned), rtol=1e-4, atol=1e-3)  # Merging rounds.
    assert (logits - original).abs().max() > 1
