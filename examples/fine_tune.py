"""Fine-tune a pretrained language model under torch.compile, then generate with it. It needs transformers.

python examples/fine_tune.py                        # this machine as it is
CXX=missing CC=missing python examples/fine_tune.py  # with no compiler: the same losses, eagerly on the CPU
python examples/fine_tune.py --eager                 # the reference
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpuguard

PROMPT = "When the compiler fails,"
LESSON = f"{PROMPT} the job goes on, and the log names the cause."

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on a model hub, or a folder")
parser.add_argument("--eager", action="store_true", help="do not compile")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
# In eval mode there is no dropout, whose random numbers differ between Inductor's kernels and the eager ones.
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval()
if not arguments.eager:
    model.compile()

tokens = tokenizer(LESSON, return_tensors="pt").input_ids.to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(8):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item()!r}")

prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
answer = model.generate(**prompt, max_new_tokens=11, do_sample=False, pad_token_id=0)
print("generated:", tokenizer.decode(answer[0]))
print("graph breaks:", sum(torch._dynamo.utils.counters["graph_break"].values()))
print("events:", [(event["code"], event["action"]) for event in gpuguard.report()["events"]])
