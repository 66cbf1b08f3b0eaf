# The figures of gpu-check's page, from the JSON lines that its steps have left so far. Each file is
# named for its step. `shape` is the matrix of the first table, and `unread` the speed model's bytes
# that a token does not read.

function field(name,    rest) {
  if (!match($0, "\"" name "\":")) return ""
  rest = substr($0, RSTART + RLENGTH)
  if (match(rest, /^"[^"]*"/)) return substr(rest, 2, RLENGTH - 2)
  return rest + 0
}

function shown(format, value) { return value > 0 ? sprintf(format, value) : "-" }
function ratio(a, b) { return shown("%.2f", b > 0 ? a / b : 0) }

# How many times as fast as that baseline.
function gain(step, type, tokens, baseline) {
  return ratio(time[step, type, tokens, baseline], time[step, type, tokens, "own"])
}

{
  step = FILENAME
  gsub(/^.*\/|\.jsonl$/, "", step)
  if (field("test") != "") {
    speed[step, field("n_gen") > 0] = field("avg_ts")
    if (field("n_gen") > 0) launches[step] = field("launches_per_token")
    bytes[step] = field("model_size") - unread
    next
  }
  method = field("method")
  key = step SUBSEP field("type") SUBSEP field("tokens")
  time[key, method ~ /^cublas/ ? method : "own"] = field("microseconds")
  if (method ~ /^cublas/) next
  kernel[key] = method
  share[key] = 100 * field("share_of_gbps")
  operations[key] = field("gops") / 1000
  bandwidth = 1e9 * field("ceiling_gbps")
  if (step == "matmul") counts[++rows] = field("tokens")
}

END {
  printf "\nThe speed model in IQ4_K: 4 layers of Llama-3.1-8B, with random weights. A copy moves %s GB/s.\n\n", shown("%.0f", bandwidth / 1e9)
  print "| Paths | Generation, t/s | Of the memory limit | Launches a token | Prompt, t/s |"
  print "|---|--:|--:|--:|--:|"
  split("model,no-WGMMA,no-DEPENDENT_LAUNCH,no-GRAPHS", steps, ",")
  split("All,Without wgmma,Without dependent launch,Without graphs", names, ",")
  for (i = 1; i <= 4; ++i) {
    step = steps[i]
    limit = bandwidth > 0 ? 100 * speed[step, 1] * bytes[step] / bandwidth : 0
    print "|", names[i], "|", shown("%.4g", speed[step, 1]), "|", shown("%.0f%%", limit), "|",
      shown("%.0f", launches[step]), "|", shown("%.6g", speed[step, 0]), "|"
  }

  printf "\nIQ4_K, %s. The last three columns are its speed over that of the other.\n\n", shape
  print "| Tokens | Kernel | µs | Of bandwidth | TOP/s | Dequantize + cuBLAS | 16-bit cuBLAS | Itself with outliers |"
  print "|--:|---|--:|--:|--:|--:|--:|--:|"
  for (i = 1; i <= rows; ++i) {
    n = counts[i]
    key = "matmul" SUBSEP "IQ4_K" SUBSEP n
    print "|", n, "|", kernel[key], "|", shown("%.1f", time[key, "own"]), "|", shown("%.0f%%", share[key]), "|",
      shown("%.0f", operations[key]), "|", gain("matmul", "IQ4_K", n, "cublas"), "|",
      gain("matmul", "IQ4_K", n, "cublas-f16"), "|",
      ratio(time["outliers", "IQ4_K", n, "own"], time[key, "own"]), "|"
  }

  printf "\n| Type | Of bandwidth, 1 token | Over 16-bit cuBLAS, 1 | 16 | %d | Over Q4_0, %d |\n", many, many
  print "|---|--:|--:|--:|--:|--:|"
  count = split(types, names, ",")
  for (i = 1; i <= count; ++i) {
    type = names[i]
    print "|", type, "|", shown("%.0f%%", share["types", type, 1]), "|", gain("types", type, 1, "cublas-f16"), "|",
      gain("types", type, 16, "cublas-f16"), "|", gain("types", type, many, "cublas-f16"), "|",
      ratio(time["types", "Q4_0", many, "own"], time["types", type, many, "own"]), "|"
  }
}
