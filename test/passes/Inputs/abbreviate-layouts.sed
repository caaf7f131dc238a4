# Shortens the layouts that --mlir-print-local-scope prints, so that a CHECK line can show a complete type:
#
#   tensor<8x4xf32, #dist.layout<#dist.mesh<@m ["x" = 2] ranks [0, 1]>, [8 ["x"], 4]>>
#   tensor<8x4xf32, @m [8 ["x"], 4]>
s/#dist\.layout<#dist\.mesh<\(@[^ ]*\)[^>]*>, \([^>]*\)>/\1 \2/g
