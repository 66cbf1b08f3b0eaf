#include "api/models/job.h"

#include <algorithm>

#include "base/cancel.h"
#include "models/text/text.h"
#include "pipeline/chat/dialogue.h"

using namespace tileq;
using namespace tileq::api;

namespace {

void send(tileq_job& job, int32_t kind, const std::string& text, tileq_event event = {}) {
  event.kind = kind;
  event.text = text.c_str();
  event.bytes = std::ssize(text);
  const CancelScope shield(nullptr);  // The callback's own calls are no part of the job.
  if (job.callback != nullptr && job.callback(&event, job.user) != 0) job.is_cancelled = true;
}

template <class Options, auto kJob>
Record run(const char* const* settings, Monitor& monitor) {
  return record_of(kJob(parsed<Options>(settings), monitor));
}

Record run_quantize(const char* const* settings, Monitor& monitor) {
  auto options = parsed<QuantizeOptions>(settings);
  if (options.output.empty() && !options.type.empty())
    options.output = default_output(options.input, options.type);
  return record_of(quantize_model(options, monitor));
}

struct Command {
  std::string_view name;
  Record (*run)(const char* const* settings, Monitor& monitor);
};

constexpr Command kCommands[] = {
    {"quantize", run_quantize},
    {"convert", run<ConvertOptions, convert_model>},
    {"imatrix", run<ImatrixOptions, make_imatrix>},
    {"perplexity", run<PerplexityOptions, measure_perplexity>},
    {"compare", run<CompareOptions, compare_models>},
    {"ladder", run<LadderOptions, make_ladder>},
    {"generate", run<GenerateOptions, generate_text>},
    {"chat", run<DialogueOptions, chat_once>},
    {"tokenize", run<TokenizeOptions, tokenize_text>},
    {"inspect", run<FileOptions, inspect_model>},
    {"verify", run<FileOptions, verify_model>},
    {"dump", run<DumpOptions, dump_tensor>},
    {"speed-model", run<SpeedModelOptions, write_speed_model>},
};

const Record& result_at(const tileq_job* job, const char* path) {
  const Record& record = given(job, "job")->results.record;
  try {
    return record.at(Record::json_pointer(given(path, "path")));
  } catch (const Record::exception&) {
    fail("there is no result '", path, "'");
  }
}

}  // namespace

// A callback's wish to cancel is thrown only from progress. A log line may come while an error is
// being handled, or when the work is done.
void tileq_job::log(const std::string& line) { send(*this, TILEQ_LOG, printable(line)); }

void tileq_job::warn(const std::string& sentence) {
  send(*this, TILEQ_WARNING, warnings.emplace_back(printable(sentence)));
}

void tileq_job::advance(const Progress& progress) {
  const double perplexity = progress.loss.count() > 0 ? perplexity_of(progress.loss) : 0;
  send(*this, TILEQ_PROGRESS, stage_name(progress.stage),
       {0, nullptr, 0, progress.done, progress.total, perplexity});
  check_cancelled();
}

void tileq_job::output(std::string_view text) { send(*this, TILEQ_OUTPUT, std::string(text)); }

tileq_status api::run_in(tileq_job* job,
                         const std::function<void(tileq_job::Results&)>& work) noexcept {
  return guarded([&] {
    const Claim claim(given(job, "job")->is_busy, "job");
    const CancelScope scope(&job->is_cancelled);
    job->warnings.clear();
    const auto publish = [&](tileq_job::Results results) {
      job->results = std::move(results);
      job->results.record["warnings"] = job->warnings;
    };
    try {
      check_cancelled();
      tileq_job::Results results;
      work(results);
      publish(std::move(results));
    } catch (...) {
      publish({});
      throw;
    }
  });
}

tileq_status tileq_job_create(tileq_callback callback, void* user, tileq_job** job) {
  return created(job, [&] {
    auto result = std::make_unique<tileq_job>();
    result->callback = callback;
    result->user = user;
    return result;
  });
}

void tileq_job_free(tileq_job* job) { delete job; }

tileq_status tileq_job_cancel(tileq_job* job) {
  return guarded([&] { given(job, "job")->is_cancelled = true; });
}

tileq_status tileq_job_run(tileq_job* job, const char* command, const char* const* options) {
  return run_in(job, [&](tileq_job::Results& results) {
    const auto* found = std::ranges::find(kCommands, given(command, "command"), &Command::name);
    if (found == std::end(kCommands))
      throw UsageError(concat("the command '", command, "' is unknown"));
    results.record = found->run(options, *job);
  });
}

tileq_status tileq_job_number(const tileq_job* job, const char* path, double* number) {
  return guarded([&] {
    const Record& value = result_at(job, path);
    if (!value.is_number() && !value.is_array() && !value.is_boolean())
      fail("the result '", path, "' is not a number");
    double& out = *given(number, "number");
    if (value.is_array()) out = static_cast<double>(value.size());
    if (value.is_boolean()) out = value.get<bool>() ? 1 : 0;
    if (value.is_number()) out = value.get<double>();
  });
}

tileq_status tileq_job_text(const tileq_job* job, const char* path, const char** text,
                            int64_t* bytes) {
  return guarded([&] {
    const auto* value = result_at(job, path).get_ptr<const std::string*>();
    if (value == nullptr) fail("the result '", path, "' is not a text");
    *given(text, "text") = value->c_str();
    if (bytes != nullptr) *bytes = std::ssize(*value);
  });
}

tileq_status tileq_job_json(tileq_job* job, const char** json) {
  return guarded([&] {
    tileq_job::Results& results = given(job, "job")->results;
    if (results.json.empty())
      results.json = results.record.dump(-1, ' ', true, Record::error_handler_t::replace);
    *given(json, "json") = results.json.c_str();
  });
}
