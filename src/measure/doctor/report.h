// What `doctor` shows: the survey of a job, and the advice that follows from it.
#pragma once

#include <string>

#include "measure/doctor/survey.h"

namespace shardlm {

std::string survey_as_text(const Survey& survey);
std::string survey_as_json(const Survey& survey);

}  // namespace shardlm
