format: 1
model: meta-llama/Llama-3.2-11B-Vision-Instruct
engine:
  max_model_len: 4096
  max_num_seqs: 32
  max_num_prefill_seqs: 1
  limit_mm_per_prompt: {image: 4}
thresholds:
  accuracy: 0.75
