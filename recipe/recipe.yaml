# The conda package, which ./dev package builds. Its versions are those of env/build.txt.
package:
  name: shardlm
  version: 0.2.0

source:
  path: ..

build:
  number: 0
  script:
    # The kernels are tuned and tested with the project's own flags.
    - unset CXXFLAGS
    # With this flag, the linker takes the bridge's hidden zstd for the one that libcurl needs.
    - export LDFLAGS=${LDFLAGS//-Wl,--allow-shlib-undefined/}
    - export "CARGO_TARGET_$(uname -m | tr a-z A-Z)_UNKNOWN_LINUX_GNU_LINKER=$CC"
    # A build keeps this variable for a site's own certificates, and drops npm's.
    - export NODE_EXTRA_CA_CERTS=${SSL_CERT_FILE:-}
    - cmake -S . -B build/conda -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release
    - cmake --build build/conda --parallel "$CPU_COUNT"
    - cmake --install build/conda --strip

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake=4.4.4
    - ninja=1.13.2
    - nodejs=26.10.0
    - pkg-config=0.29.2
    - rust=1.96.0
  # Each library adds itself to what the package needs at run time.
  host:
    - cli11=2.7.2
    - fmt=12.2.0
    - libboost-headers=1.91.0
    - libcurl=8.23.0
    - libedit=3.1.20260512
    - libhwloc=2.15.0
    - libhwy=1.4.0
    - mpich=5.0.2
    - nlohmann_json=3.12.0
    - openssl=3.6.5
  run_exports:
    - ${{ pin_subpackage('shardlm', upper_bound='x.x') }}

tests:
  - package_contents:
      bin: [shardlm]
      lib: [shardlm]
      include: [shardlm/shardlm.h]
      files: [lib/cmake/shardlm/shardlm-config.cmake]
  - script:
      - shardlm --version
      - mkdir tiny
      - >-
        echo '{"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2}' > tiny/config.json
      - shardlm bench --model tiny --random-weights --ranks 2 --input-length 8 --output-length 4

about:
  summary: Fine-tunes and runs Hugging Face language models over MPI
  license: Apache-2.0
  license_file: LICENSE
