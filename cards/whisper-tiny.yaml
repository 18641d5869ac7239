format: 1
model: openai/whisper-tiny
engine:
  max_num_seqs: 8
  block_size: 16
