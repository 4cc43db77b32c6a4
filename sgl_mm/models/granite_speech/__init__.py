"""Granite Speech: a Conformer and a Q-Former in front of a Granite decoder, with an audio adapter."""
