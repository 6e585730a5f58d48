"""The parts of llm_probe.py: hooks on a pretrained model, and relations between real words."""
