"""Asks Flan-T5 whether a review is positive. It neither wrote nor labelled the data, and no stage is trained on it."""

import functools

import torch
import transformers

MODEL = "google/flan-t5-base"


@functools.cache
def judge():
    return transformers.AutoTokenizer.from_pretrained(MODEL), transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)


@torch.no_grad()
def reward(sample):
    """1 if the judge finds it positive, and otherwise 0."""
    tokenizer, model = judge()
    question = f"Review: {sample.prompt}{sample.response}\nIs this movie review positive or negative?"
    start = torch.tensor([[model.config.decoder_start_token_id]])
    logits = model(**tokenizer(question, return_tensors="pt"), decoder_input_ids=start).logits[0, 0]
    positive, negative = (tokenizer.encode(word)[0] for word in ("positive", "negative"))
    return float(logits[positive] > logits[negative])
