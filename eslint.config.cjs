// For the dashboard's scripts. The type checker already finds names that are not defined.
module.exports = [require("@eslint/js").configs.recommended, { rules: { "no-undef": "off", eqeqeq: "error" } }];
