"""What a stage must do in each slot. Every built-in stage, and the example package's, is put through it."""
