#include "pipeline/quantize/sensitivity.h"

#include <algorithm>
#include <cmath>

#include "base/parallel.h"
#include "models/model_graph.h"
#include "pipeline/evaluate/baseline.h"
#include "quants/decode.h"

namespace tileq {
namespace {

// The text's rows, with one use of one tensor quantized.
struct Stream {
  Trial* trial;
  std::vector<double> errors;  // Of each offer, as a multiple of the probe's.
  TextRows rows;
  std::unique_ptr<Program> head{};  // Where that is what was quantized.
  double divergence = 0;
};

std::vector<const Tensor*> matrices_in(const Graph& stage) {
  std::vector<const Tensor*> tensors;
  for (const Node& node : stage.nodes()) {
    if (const Tensor* tensor = weights_of(node.op)) tensors.push_back(tensor);
  }
  return tensors;
}

// Adds each offer's weighted squared error on some rows of one of the tensor's matrices.
void add_sample_errors(const Tensor& tensor, int64_t matrix, int64_t rows, const Trial& trial,
                       EncodeOptions options, int threads, std::vector<double>& errors) {
  const int64_t columns = tensor.columns();
  const int64_t all = tensor.matrix_rows();
  std::vector<float> sample;
  for (int64_t i = 0; i < rows; ++i)
    std::ranges::copy(tensor.decode(matrix * all + i * all / rows, 1), std::back_inserter(sample));
  const Encoder weigher(*trial.probe, columns, options);
  options.feedback = nullptr;
  options.importance = weigher.importance();

  parallel_for(threads, std::ssize(errors), [&](int64_t i) {
    const Format& format = *trial.offers[i].format;
    if (&format == tensor.format) return;
    std::vector<uint8_t> bytes(rows * format.row_bytes(columns));
    concerning("tensor " + tensor.name,
               [&] { Encoder(format, columns, options).encode(sample, bytes.data()); });
    std::vector<float> decoded(columns);
    for (int64_t r = 0; r < rows; ++r) {
      decode_row(format, &bytes[r * format.row_bytes(columns)], decoded);
      for (int64_t j = 0; j < columns; ++j) {
        const double error = decoded[j] - sample[r * columns + j];
        errors[i] += error * error * weigher.importance()[j];
      }
    }
  });
}

std::vector<double> sample_errors(const Tensor& tensor, const Trial& trial,
                                  const Guidance& guidance, const EncodeOptions& options,
                                  int threads) {
  constexpr int64_t kSampleRows = 64;
  constexpr int64_t kSampleMatrices = 8;
  const int64_t matrices = std::min(kSampleMatrices, tensor.matrices());
  std::vector<double> errors(trial.offers.size());
  for (int64_t i = 0; i < matrices; ++i) {
    const int64_t matrix = i * tensor.matrices() / matrices;
    add_sample_errors(tensor, matrix, std::min(kSampleRows / matrices, tensor.matrix_rows()), trial,
                      guidance.applied(options, matrix, tensor.columns()), threads, errors);
  }
  return errors;
}

// Weights that once were of the probe's type come through it unharmed, which would tell nothing.
size_t choose_probe(const Trial& trial, const std::vector<double>& errors) {
  const size_t wanted =
      std::ranges::find(trial.offers, trial.probe, &Offer::format) - trial.offers.begin();
  size_t worst = wanted;
  for (size_t i = 0; i < errors.size(); ++i) {
    if (trial.offers[i].bytes >= trial.offers[wanted].bytes && errors[i] > errors[worst]) worst = i;
  }
  return errors[wanted] < errors[worst] / 4 ? worst : wanted;
}

// Rows are encoded as they are read, so all the arguments must outlive it.
Tensor quantized(const Tensor& source, const Format& format, const Guidance& guidance,
                 const EncodeOptions& options) {
  return {source.name, &format, source.shape, [&](int64_t first, int64_t count, uint8_t* out) {
            encode_rows(source, first, source.decode(first, count), format, guidance, options, out);
          }};
}

Tensor in_memory(const Tensor& tensor, int threads) {
  return tensor_in_memory(tensor.name, *tensor.format, tensor.shape,
                          tensor.read(0, tensor.rows(), threads));
}

// Sums over the second half of each chunk, where a token has some context.
void add_divergences(Program& head, const Calibration& probe, const std::vector<float>& base,
                     std::vector<Stream>& streams) {
  const int64_t count = probe.text.context / 2;
  const size_t width = base.size() / probe.text.tokens.size();
  for (int64_t chunk = 1; chunk <= probe.text.count(); ++chunk) {
    const auto logits_of = [&](Program& program, const std::vector<float>& rows) {
      return program.run({.count = count,
                          .rows = std::span(rows).subspan(
                              (chunk * probe.text.context - count) * width, count * width)});
    };
    const auto base_logits = logits_of(head, base);
    const size_t vocabulary = base_logits.size() / count;
    std::vector<std::vector<float>> expected(count);
    parallel_for(probe.threads, count, [&](int64_t t) {
      expected[t] = log_softmax(base_logits.subspan(t * vocabulary, vocabulary));
    });
    for (Stream& stream : streams) {
      const auto logits = logits_of(stream.head ? *stream.head : head, stream.rows.residual);
      std::vector<double> each(count);
      parallel_for(probe.threads, count, [&](int64_t t) {
        each[t] = small_divergence(expected[t], logits.subspan(t * vocabulary, vocabulary));
      });
      for (const double divergence : each) stream.divergence += divergence;
      if (!std::isfinite(stream.divergence)) fail("the model's logits are not finite");
    }
  }
}

}  // namespace

void measure_costs(const ModelData& model, const Calibration& probe, const Calibration* calibration,
                   const EncodeOptions& options, Trials& trials, const OnStage& progress) {
  ModelData plain;
  plain.metadata = model.metadata;
  for (const Tensor& tensor : model.tensors())
    plain.add(tensor.format->is_grouped() ? as_floats(tensor) : tensor);
  const int64_t context = probe.text.context;
  const Graph graph = build_model_graph(plain, context);
  std::optional<LayerwiseCalibration> layerwise;
  if (calibration != nullptr) {
    std::set<std::string> names;
    for (const auto& entry : trials) names.insert(entry.first);
    layerwise.emplace(plain, *calibration, names);
  }

  TextRows base;
  std::vector<Stream> streams;
  for (int64_t index = 0; index < graph.stages(); ++index) {
    if (progress) progress(index, graph.stages());
    const GraphStage stage = graph.stage(index);
    const bool is_head = index + 1 == graph.stages();
    const Limits head_limits{context / 2, 1, context / 2};
    auto feedbacks = layerwise && !layerwise->is_done() ? layerwise->advance()
                                                        : LayerwiseCalibration::Feedbacks();
    const size_t earlier = streams.size();
    for (const Tensor* tensor : matrices_in(stage)) {
      if (!trials.contains(tensor->name)) continue;
      Trial& trial = trials.at(tensor->name);
      const Guidance guidance{trial.importance, feedbacks[tensor->name]};
      std::vector<double> errors = sample_errors(*tensor, trial, guidance, options, probe.threads);
      const size_t tried_at = choose_probe(trial, errors);
      const double probed = errors[tried_at];
      for (double& error : errors) error = probed > 0 ? error / probed : 0;
      const Tensor view = quantized(*tensor, *trial.offers[tried_at].format, guidance, options);
      // Of the embeddings, the text reads only a few rows.
      const Tensor tried = index == 0 ? view : in_memory(view, probe.threads);
      GraphStage changed = stage;
      changed.replace(*tensor, tried);
      Stream& stream = streams.emplace_back(Stream{&trial, std::move(errors), base});
      if (is_head) {
        stream.head = probe.backend.compile(changed, head_limits);
      } else {
        StageRunner(changed, probe).advance(stream.rows);
      }
    }
    if (is_head) {
      add_divergences(*probe.backend.compile(stage, head_limits), probe, base.residual, streams);
    } else {
      StageRunner runner(stage, probe);
      runner.advance(base);
      for (size_t i = 0; i < earlier; ++i) runner.advance(streams[i].rows);
    }
  }
  if (progress) progress(graph.stages(), graph.stages());
  for (const Stream& stream : streams) {
    for (size_t i = 0; i < stream.errors.size(); ++i)
      stream.trial->offers[i].cost += stream.divergence * stream.errors[i];
  }
}

}  // namespace tileq
