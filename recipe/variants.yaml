cxx_compiler: [gxx]
cxx_compiler_version: ["14"]
# The glibc of RHEL 8, which many clusters still run.
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
