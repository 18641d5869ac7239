format: 1
model: microsoft/Phi-3.5-vision-instruct
engine:
  max_model_len: 4096
  limit_mm_per_prompt: {image: 4}
thresholds:
  accuracy: 0.75
