"""Fine-tunes distilgpt2 with LoRA. Only the Trainer's import and its `slots` are Accrual's.

python examples/lora/train.py
accrual train --workers 2 -- python examples/lora/train.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import transformers

from accrual.hf import Trainer

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 with LoRA.")
parser.add_argument("--text", type=Path, help="a paragraph is a row; default: Python's manual")
parser.add_argument("--updates", type=int, default=100)
parser.add_argument("--dropout", type=float, default=0.1)
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
paragraphs = [" ".join(words) for part in text.split("\n\n") if (words := part.split())]
rows = [tokenizer(paragraph, truncation=True, max_length=32) for paragraph in paragraphs]

transformers.set_seed(1)
base = transformers.AutoModelForCausalLM.from_pretrained(
    MODEL, resid_pdrop=args.dropout, embd_pdrop=args.dropout, attn_pdrop=args.dropout
)
adapter = peft.LoraConfig(
    task_type="CAUSAL_LM", r=8, lora_dropout=args.dropout, fan_in_fan_out=True
)

trainer = Trainer(
    model=peft.get_peft_model(base, adapter),
    args=transformers.TrainingArguments(
        output_dir="runs/lora",
        per_device_train_batch_size=4,
        max_steps=args.updates,
        learning_rate=1e-3,
        warmup_steps=args.updates // 10,
    ),
    train_dataset=rows,
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    slots=2,
)
trainer.train()
trainer.save_model()
