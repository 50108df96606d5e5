#pragma once

#include <string>
#include <string_view>
#include <vector>

/// The screen behind standard error, if there is one.
namespace trainer::terminal {

/// A launcher that relays standard error sets this to its own terminal's width. 0 says that there is none.
constexpr const char* columns_variable = "TRAINER_COLUMNS";

/// The width of the terminal on which standard error ends up, directly or through mpirun. 0 if it goes elsewhere, and
/// then nothing writes a control code there.
int columns();

/// Replaces the status line, which stays below the log's messages; an empty one removes it. Does nothing without a
/// terminal, or where the log drops `info`. Any thread may call it.
void show_status(std::string_view line);

/// "label ███──── field  field", filled between two fractions of the bar. To stay narrower than `width`, it leaves out
/// the fields before the last.
std::string bar_line(std::string_view label, double from, double to, std::vector<std::string> fields, int width);

/// `text` with its control characters spelled out, as in \n, \x1b and \xc2\x9b, except those in `kept`.
std::string printable(std::string_view text, std::string_view kept = "");

/// One word that a shell reads back as `text`. It holds no control character.
std::string shell_word(std::string_view text);

}  // namespace trainer::terminal
