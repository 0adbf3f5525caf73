"""Paged decode, MLA decode and ragged prefill, around one online-softmax loop."""
