"""The language models of transformers, captured as one program for the prompt and one for each further token.

language_model.py   checks that a module is a decoder, and sets a copy of it up for capture
caches.py           what the model keeps its keys and values in, in place of transformers' growing cache
steps.py            calls the model as `generate` would, with masks and positions that the device works out
experts.py          a mixture of experts in static shapes
repeats.py          traces one of the layers that are alike, and copies its nodes for the others
text.py             the tokenizer
"""
