format: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine:
  max_model_len: 1024
  max_num_seqs: 8
