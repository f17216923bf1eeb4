# The tests' oracle and the benchmarks' peer. scripts/test.sh installs it.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - cryptography
  - matplotlib-base=3.10
  - numpy=2
  - pillow=12
  - pip
  - pytest=8
  - pytest-xdist=3
  - pytorch-cpu=2.13.0
  - pyyaml=6
  - safetensors
  - scikit-learn=1
  - selenium=4
  - torchvision=0.28
  # conda-forge has no builds of these that solve beside this PyTorch.
  - pip:
      - accelerate==1.16.*
      - datasets==5.2.*
      - grpcio==1.*
      - grpcio-tools==1.*
      - onnx==1.24.*
      - onnxruntime==1.32.*
      - onnxscript==0.7.*
      - peft==0.22.*
      - timm==1.0.*
      - torchao==0.18.*
      - transformers==5.27.*
      - types-grpcio
      - types-protobuf
      - types-tqdm
      - webdataset==1.0.*
