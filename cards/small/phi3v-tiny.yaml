format: 1
model: ../../build/checkpoints/phi3v-tiny
engine:
  max_model_len: 768
  max_num_seqs: 2
  max_num_batched_tokens: 128
  block_size: 16
  limit_mm_per_prompt: {image: 2}
  mm_processor_kwargs: {num_crops: 1}
workload: {prompts: 3, max_tokens: 6}
